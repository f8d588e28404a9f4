"""What a run did, as typed records. JSON and Markdown are views of them."""
