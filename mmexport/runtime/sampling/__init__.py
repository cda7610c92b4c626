"""From the decoder's logits to tokens and text."""
