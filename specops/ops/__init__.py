"""One module a family: the typed function, its documentation and its fake kernel."""
