"""What a request may say, in our own form and in OpenAI's. Checking it opens no file and needs no model."""
