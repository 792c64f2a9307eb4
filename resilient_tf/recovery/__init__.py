"""The one recovering session, on which all the wrappers stand."""
