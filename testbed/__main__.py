"""Build what most tests need. `make test` runs this beside the type check, which leaves a core idle."""

from mistral_serve import LLM, Settings
from testbed import family, models, scripted

models.transplant()
scripted.reasoner()
scripted.caller()
for layout in family.LAYOUTS:
    family.relative(layout)
LLM(Settings(model=str(models.miniature()), device="cpu", kv_cache_tokens=16)).close()  # which compiles the C kernels
