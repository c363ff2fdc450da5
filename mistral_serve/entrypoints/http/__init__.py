"""The HTTP server. A request passes `gate`, sends its `body`, and as a `Caller` is answered by one of the `routes`."""
