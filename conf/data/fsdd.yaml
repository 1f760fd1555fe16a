name: fsdd
