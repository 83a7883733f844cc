"""This part is the page. Gradio holds the controls, and HTML patches keep the transcript current."""
