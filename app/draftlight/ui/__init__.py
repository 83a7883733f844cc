"""The page. Gradio holds the controls; a stream of HTML patches keeps the transcript current."""
