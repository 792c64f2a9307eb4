"""The other tasks: who they are, whether they answer, and what they have agreed on."""
