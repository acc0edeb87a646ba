"""What keeps a faulty feed from moving `cvr`. A doubt stops the teaching, so there is nothing to undo later."""
