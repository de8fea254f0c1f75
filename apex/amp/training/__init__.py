"""What happens between the loss and the next forward pass: scaling, unscaling and the step."""
