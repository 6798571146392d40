"""Images with boxes, as the tools for object detection export them."""
