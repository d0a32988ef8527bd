"""From a request to a prompt: chat templates, media files, and the threads and processes that read them."""
