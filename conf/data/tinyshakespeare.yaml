name: tinyshakespeare
