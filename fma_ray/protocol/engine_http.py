"""An engine's HTTP interface: its paths, and the headers that its gate reads and writes."""

# vLLM's routes for clients that work in tokens. They are on only with its --enable-scale-out.
SCALE_OUT_PATHS = frozenset(
    {
        "/inference/v1/generate",
        "/v1/chat/completions/render",
        "/v1/completions/render",
        "/v1/responses/render",
        "/v1/messages/render",
        "/cohere/v2/chat/render",
        "/v1/chat/completions/derender",
        "/v1/completions/derender",
    }
)
INFERENCE_PATHS = frozenset(
    {
        "/v1/chat/completions",
        "/v1/chat/completions/batch",
        "/v1/completions",
        "/v1/embeddings",
        "/v2/embed",
        "/pooling",
        "/cohere/v2/chat",
        "/v1/responses",
        "/v1/messages",
        "/v1/messages/count_tokens",
        "/v1/audio/transcriptions",
        "/v1/audio/translations",
        "/v1/rerank",
        "/v2/rerank",
        "/rerank",
        "/v1/score",
        "/score",
        "/classify",
        "/generative_scoring",
        "/v1/systemone",
        "/tokenize",
        "/detokenize",
        *SCALE_OUT_PATHS,
    }
)

# The GET routes that the inference secret opens.
READ_PATHS = frozenset({"/metrics", "/v1/models"})
# The gate answers this one itself, even while it is closed, with its running and paused requests.
IN_FLIGHT_PATH = "/fma/in-flight"

# vLLM's routes for sleep mode. Every other engine answers on the same ones.
SLEEP_PATH = "/sleep"
WAKE_PATH = "/wake_up"
IS_SLEEPING_PATH = "/is_sleeping"

SECRET_HEADER = "x-fma-secret"
# Marks a request that the controller has just admitted. A drain waits briefly for these to arrive.
TICKET_HEADER = "x-fma-ticket"
# A request's id, by which the launcher tells which request an engine crashed on.
REQUEST_HEADER = "x-fma-request"
# The LoRA adapter that a request is for, percent-encoded. Only a gateway may set it.
ADAPTER_HEADER = "x-fma-adapter"
# Marks a response from a closed gate. The engine never saw the request, so it is safe to retry.
REFUSED_HEADER = "x-fma-refused"
# An engine may report in this header for how many whole milliseconds a request queued inside it.
# The gateway adds that to x-fma-wait-ms, and does not pass this header on.
QUEUED_HEADER = "x-fma-queued-ms"
# A gateway that has several replicas to choose from sends its id in this header. The gate answers
# in the same one with the number of requests that it has from other gateways.
LOAD_HEADER = "x-fma-load"

# The gate adds this to a paused stream. Clients ignore it, but it restarts their read timeouts.
PAUSE_COMMENT = b": paused\n\n"

# Longer than the gateway keeps an idle connection, so that the engine never closes one under it.
KEEP_ALIVE_S = 120

# The code of the error for an image that could not be made or moved. The engine is unharmed.
STORE_FAILED = "store_failed"
