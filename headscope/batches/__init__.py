"""From the caller's batch, in any form, to padded micro-batches, and back to the caller's layout."""
