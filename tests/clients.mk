# Other people's clients, for the slow tests. They don't install beside the Inferless SDK, so they get an environment
# of their own. It sees the main one behind its own packages, which saves a second torch (guidellm demands one).
CLIENT_PACKAGES := guidellm langchain-openai litellm 'lm-eval[api]' mistralai openai-agents 'pydantic-ai-slim[openai]' \
	schemathesis
# For the page's tests in Firefox. Later releases send a command that Debian's firefox-esr 153 does not know.
CLIENT_PACKAGES += 'playwright<1.65'
CLIENTS := $(ENVS)/clients/installed-$(shell cksum < tests/clients.mk | cut -d' ' -f1)
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
export CLIENTS_BIN := $(ENVS)/clients/bin

# The coding agents. Without npm, their tests are skipped.
AGENT_PACKAGES := @openai/codex @anthropic-ai/claude-code ai@6 @ai-sdk/openai@3 zod
AGENTS := $(ENVS)/agents/$(notdir $(CLIENTS))
export AGENTS_MODULES := $(ENVS)/agents/node_modules

test-slow: $(CLIENTS) $(if $(shell command -v npm),$(AGENTS))

# Of the packages' scripts, only Claude Code's is needed. It puts the program for this machine in place.
$(AGENTS):
	rm -rf $(@D) && mkdir -p $(@D)
	npm install --prefix $(@D) --no-audit --no-fund --ignore-scripts $(AGENT_PACKAGES)
	node $(AGENTS_MODULES)/@anthropic-ai/claude-code/install.cjs
	touch $@

$(CLIENTS): | $(DEV)
	$(PYTHON) -m venv --clear $(ENVS)/clients
	$(BIN)/python $(SITE_PACKAGES) > "$$($(CLIENTS_BIN)/python $(SITE_PACKAGES))/main-environment.pth"
	$(CLIENTS_BIN)/python -m pip install --no-warn-conflicts $(CLIENT_PACKAGES)
	touch $@
