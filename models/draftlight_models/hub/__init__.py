"""This part finds models on the hub or on disk, downloads them, and lists the ones that Draftlight knows."""
