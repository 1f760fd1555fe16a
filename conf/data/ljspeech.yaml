name: ljspeech
