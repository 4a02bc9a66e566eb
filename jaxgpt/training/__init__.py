"""The loss, optimizers, the step and the loop. Nothing here touches a file or prints."""
