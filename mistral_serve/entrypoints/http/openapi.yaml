openapi: 3.1.0
info:
  title: mistral-serve
  description: One loaded model behind OpenAI's, Inferless's and MLflow's formats. In a request, null means unset.
security: [{key: []}]

paths:
  /v1/chat/completions:
    post:
      summary: OpenAI's chat completions
      operationId: chat_completions
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/ChatRequest"}
            example: {messages: [{role: user, content: Hello}], max_tokens: 20}
      responses:
        "200":
          description: The answer or, with `stream`, events of `chat.completion.chunk` and then `[DONE]`.
          content:
            application/json: {schema: {$ref: "#/components/schemas/Completion"}}
            text/event-stream: {}
        default: {$ref: "#/components/responses/Error"}

  /v2/models/{name}/infer:
    post: &infer
      summary: Inferless's format
      parameters:
        - {name: name, in: path, required: true, description: Any name., schema: {type: string}, example: mistral}
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Inputs"}
            example: {inputs: [{name: prompt, shape: [1], datatype: BYTES, data: [Hello]}]}
      responses:
        "200":
          description: "`generated_text`, `finish_reason`, `prompt_tokens` and `completion_tokens`."
          content:
            application/json: {schema: {$ref: "#/components/schemas/Outputs"}}
        default: {$ref: "#/components/responses/Error"}
  /v2/models/{name}/versions/1/infer:
    post: *infer

  /invocations:
    post:
      summary: MLflow's format
      description: A body with `messages` is a chat request, and can stream. Any other is a table.
      operationId: invocations
      requestBody:
        required: true
        content:
          application/json:
            schema:
              anyOf: [{$ref: "#/components/schemas/Table"}, {$ref: "#/components/schemas/ChatRequest"}]
            example: {dataframe_records: [{messages: [{role: user, content: Hello}]}], params: {max_tokens: 20}}
      responses:
        "200":
          description: One text for each row of a table, in order, or the answer to a chat request.
          content:
            application/json:
              schema:
                anyOf:
                  - type: object
                    required: [predictions]
                    properties: {predictions: {type: array, items: {type: string}}}
                  - $ref: "#/components/schemas/Completion"
            text/event-stream: {}
        default: {$ref: "#/components/responses/Error"}

  /v1/models:
    get:
      summary: The loaded model
      operationId: models
      responses:
        "200":
          description: A list of one.
          content:
            application/json:
              schema:
                type: object
                required: [object, data]
                properties:
                  object: {const: list}
                  data:
                    type: array
                    items:
                      type: object
                      required: [id, object, created, owned_by, max_model_len]
                      properties:
                        id: {type: string}
                        object: {const: model}
                        created: {type: integer}
                        owned_by: {type: string}
                        max_model_len: {type: integer, description: "The context, in tokens."}
        default: {$ref: "#/components/responses/Error"}

  /health:
    get:
      summary: Whether the model is ready
      operationId: health
      security: []
      responses:
        "200": {description: It is., content: {application/json: {example: {status: ok}}}}
        "503": {$ref: "#/components/responses/Error"}

  /metrics:
    get:
      summary: Prometheus metrics
      operationId: metrics
      security: []
      responses:
        "200": {description: In Prometheus's text format., content: {text/plain: {}}}

components:
  securitySchemes:
    key: {type: http, scheme: bearer, description: Needed only if the server was given an `api_key`.}

  responses:
    Error:
      description: >-
        400 a mistake in `param`; 401 a wrong key; 408 a stalled body; 413 a body too large; 429 too many requests in
        flight, with `Retry-After`; 503 the engine failed this request or has stopped.
      content:
        application/json:
          schema:
            type: object
            required: [error]
            properties:
              error:
                type: object
                required: [message, type, param, code]
                properties:
                  message: {type: string}
                  type: {type: string}
                  param: {type: [string, "null"]}
                  code: {type: [string, "null"]}

  schemas:
    ChatRequest:
      type: object
      description: An option that would change the answer and is not built is refused by name. Other keys are ignored.
      required: [messages]
      properties:
        model: {type: string, description: Any name reaches the loaded model.}
        messages: {$ref: "#/components/schemas/Messages"}
        max_completion_tokens: {type: integer, minimum: 1, description: "Left out, as many as the context has room for."}
        max_tokens: {type: integer, minimum: 1, description: The older name of `max_completion_tokens`.}
        temperature: {type: number, minimum: 0, default: 0.15}
        top_p: {type: number, minimum: 0, maximum: 1, default: 1}
        top_k: {type: integer, minimum: -1, default: 0, description: 0 and -1 keep every token.}
        repetition_penalty: {type: number, exclusiveMinimum: 0, default: 1}
        presence_penalty: {type: number, minimum: -2, maximum: 2, default: 0}
        frequency_penalty: {type: number, minimum: -2, maximum: 2, default: 0}
        seed: {type: integer}
        stop:
          type: [string, array]
          maxLength: 1000
          maxItems: 64
          items: {type: string, maxLength: 1000}
        ignore_eos: {type: boolean, default: false, description: "Go on to the token limit, for benchmarks."}
        n: {type: integer, minimum: 1, default: 1, description: Each choice counts as a request in flight.}
        logprobs: {type: boolean, default: false}
        top_logprobs: {type: integer, minimum: 0, maximum: 20, default: 0}
        stream: {type: boolean, default: false}
        stream_options: {type: object, properties: {include_usage: {type: boolean}}}
        response_format:
          type: object
          required: [type]
          properties:
            type: {enum: [text, json_object, json_schema]}
            json_schema:
              type: object
              required: [schema]
              properties:
                name: {type: string}
                schema: {type: object, description: "Always enforced, whatever `strict` says."}
        tools: {type: array, items: {$ref: "#/components/schemas/Tool"}}
        tool_choice:
          anyOf: [{enum: [auto, none, required]}, {$ref: "#/components/schemas/Tool"}]
          default: auto
        parallel_tool_calls: {type: boolean, default: true}

    Messages:
      type: array
      minItems: 1
      items:
        type: object
        required: [role]
        properties:
          role: {enum: [user, system, developer, assistant, tool]}
          content:
            type: [string, array, "null"]
            items:
              anyOf:
                - type: object
                  required: [type, text]
                  properties: {type: {const: text}, text: {type: string}}
                - type: object
                  required: [type, image_url]
                  properties:
                    type: {const: image_url}
                    image_url:
                      type: object
                      required: [url]
                      properties: {url: {type: string, format: uri, description: "A data:, http or https URL."}}
          tool_calls: {type: array, items: {$ref: "#/components/schemas/ToolCall"}}
          tool_call_id: {type: string}

    Tool:
      type: object
      required: [type, function]
      properties:
        type: {const: function}
        function:
          type: object
          required: [name]
          properties:
            name: {type: string, pattern: "^[a-zA-Z0-9_-]{1,64}$"}
            description: {type: string}
            parameters: {type: object, description: A JSON Schema.}

    ToolCall:
      type: object
      required: [id, type, function]
      properties:
        id: {type: string}
        type: {const: function}
        function:
          type: object
          required: [name, arguments]
          properties: {name: {type: string}, arguments: {type: string, description: JSON text.}}

    Completion:
      type: object
      required: [id, object, created, model, choices, usage]
      properties:
        id: {type: string}
        object: {const: chat.completion}
        created: {type: integer}
        model: {type: string}
        choices:
          type: array
          items:
            type: object
            required: [index, message, logprobs, finish_reason]
            properties:
              index: {type: integer}
              message:
                type: object
                required: [role, content, refusal]
                properties:
                  role: {const: assistant}
                  content: {type: [string, "null"]}
                  refusal: {type: "null"}
                  tool_calls: {type: array, items: {$ref: "#/components/schemas/ToolCall"}}
              logprobs: {type: [object, "null"]}
              finish_reason: {enum: [stop, length, tool_calls]}
        usage:
          type: object
          required: [prompt_tokens, completion_tokens, total_tokens, prompt_tokens_details]
          properties:
            prompt_tokens: {type: integer}
            completion_tokens: {type: integer}
            total_tokens: {type: integer}
            prompt_tokens_details: {type: object, properties: {cached_tokens: {type: integer}}}

    Tensor:
      type: object
      required: [name, data]
      properties:
        name: {type: string}
        shape: {type: array, items: {type: integer}}
        datatype: {enum: [BYTES, INT32, INT64, FP32, FP64, BOOL]}
        data: {type: array, minItems: 1, maxItems: 1, items: {type: [string, number, boolean]}}

    Inputs:
      type: object
      required: [inputs]
      properties:
        id: {type: string, description: Given back with the outputs.}
        inputs:
          type: array
          items:
            $ref: "#/components/schemas/Tensor"
            properties:
              name:
                enum: [prompt, system_prompt, temperature, top_p, top_k, repetition_penalty, max_tokens, do_sample,
                       image_urls, messages, json_schema, seed]

    Outputs:
      type: object
      required: [model_name, model_version, outputs]
      properties:
        id: {type: string}
        model_name: {type: string}
        model_version: {const: "1"}
        outputs: {type: array, items: {$ref: "#/components/schemas/Tensor"}}

    Table:
      type: object
      description: Rows in just one of the four forms. A row's own column, such as `max_tokens`, wins over `params`.
      properties:
        dataframe_records: &rows
          type: array
          items:
            type: object
            required: [messages]
            properties: {messages: {$ref: "#/components/schemas/Messages"}}
        dataframe_split:
          type: object
          required: [columns, data]
          properties:
            columns: {type: array, items: {type: string}}
            data: {type: array, items: {type: array}}
        inputs: {type: [object, array], description: "Rows, or an object of columns."}
        instances: *rows
        params:
          type: object
          properties:
            max_tokens: {type: integer, minimum: 1, default: 500}
            temperature: {type: number, minimum: 0, default: 0.15}
            top_p: {type: number, minimum: 0, maximum: 1, default: 1}
