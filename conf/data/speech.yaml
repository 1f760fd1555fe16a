name: speech
