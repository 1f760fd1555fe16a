name: mnist
binarize: dynamic
