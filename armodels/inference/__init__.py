"""The loaded model: checkpoints, sampling requests, scoring and Hugging Face."""
