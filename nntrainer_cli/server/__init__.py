"""`nntrainer serve`: an ASGI application that queues requests for a service, which runs on the model thread."""

API_KEY_VARIABLE = "NNTRAINER_API_KEY"
