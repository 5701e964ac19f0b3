"""One folder for each library that Ottava plugs into. Each is imported only once its library is."""
