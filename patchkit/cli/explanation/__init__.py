"""What `patchkit explain` does: read a job, try it on a small stand-in for its model, and estimate its memory."""
