"""Mistral Small 3.1, text and images, in 4-bit on Inferless. The manual is docs/inferless.md.

Inferless's CLI uploads the folder in which it runs, so run it in a clean copy:

    mistral-serve deploy --copy-to ~/mistral-app && cd ~/mistral-app
    inferless remote-run app.py -c inferless-runtime-config.yaml --prompt "Hello"
    inferless deploy --gpu A100 --runtime inferless-runtime-config.yaml

The CLI imports this file where only the SDK and pydantic are installed, so the engine is imported in `initialize`.
"""

from typing import Any, Optional

import inferless
from pydantic import BaseModel, Field

from mistral_serve.entrypoints.inferless import answer, answer_batch, read_flags, start_llm
from mistral_serve.errors import InvalidRequest

app = inferless.Cls(gpu="A100")


# Inferless cuts these two classes out of the file and runs them alone, so they can use no name of ours. They state
# no defaults or ranges either: `infer` applies those, as our server does, and fails a bad request without its batch.
@inferless.request
class RequestObjects(BaseModel):
    model_config = {"extra": "forbid"}

    prompt: Optional[str] = Field(default=None, description="The question.")
    system_prompt: Optional[str] = Field(default=None, description="An empty one sends none.")
    image_urls: Optional[str] = Field(default=None, description="The URL of a picture or a PDF, or a JSON array.")
    messages: Optional[str] = Field(default=None, description="OpenAI messages as JSON, in place of both prompts.")
    json_schema: Optional[str] = Field(default=None, description="A JSON Schema that the answer must fit.")
    confidence: Optional[bool] = Field(default=None, description="With a schema, score each value of the answer.")
    max_tokens: Optional[int] = Field(default=None, description="Left out, enough for the record of a page.")
    do_sample: Optional[bool] = Field(default=None, description="False is greedy, at any temperature.")
    temperature: Optional[float] = Field(default=None, description="With neither this nor do_sample, it is greedy.")
    top_p: Optional[float] = None
    top_k: Optional[int] = None
    repetition_penalty: Optional[float] = None
    seed: Optional[int] = None
    think: Optional[bool] = Field(default=None, description="False keeps a reasoning model from thinking first.")
    cache_salt: Optional[str] = Field(default=None, description="Cached work is shared only under equal salts.")


@inferless.response
class ResponseObjects(BaseModel):
    generated_text: str = Field(description="The answer alone, or the cause of an error.")
    finish_reason: str = Field(description="stop, length, or in a batched deployment error.")
    prompt_tokens: int
    completion_tokens: int
    confidence: str = Field(default="", description="If asked for, a JSON object of scores by JSON Pointer.")
    reasoning: str = Field(default="", description="A reasoning model's thoughts.")
    model: str = Field(default="", description="As JSON, what `--endpoint` needs to know of the model that answered.")


class InferlessPythonModel:
    def __init__(self, **settings: Any) -> None:
        # A deployment has MISTRAL_SERVE_* variables. A remote run has none, so its settings travel in this object.
        self.settings = settings

    @app.load
    def initialize(self) -> None:
        self.llm = start_llm(self.settings)

    @app.infer
    def infer(self, request: RequestObjects | list[Any]) -> ResponseObjects | list[Any]:
        """Answer a request, or raise if it is bad. A batched deployment passes a list, and gets errors in place."""
        if not isinstance(request, list):
            return ResponseObjects(**answer(self.llm, dict(request)))
        answers = answer_batch(self.llm, [dict(each) for each in request])
        if all(isinstance(each, dict) for each in request):  # the only form of a batch that the platform documents
            return answers
        return [ResponseObjects(**fields) for fields in answers]

    def finalize(self, *args: object) -> None:
        if hasattr(self, "llm"):
            self.llm.close()
            del self.llm


@inferless.local_entry_point
def main(flags: dict[str, str | None]) -> object:
    """Runs on your machine for `inferless remote-run`, which prints the result. `infer` runs on the platform."""
    try:
        settings, fields = read_flags(flags)
    except InvalidRequest as error:
        return f"error: {error}"  # not raised, because the CLI's report of a crash holds the access token
    return InferlessPythonModel(**settings).infer(RequestObjects(**fields))
