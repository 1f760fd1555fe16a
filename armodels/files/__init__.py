"""Reading text, images and audio as people save them, and writing files safely."""
