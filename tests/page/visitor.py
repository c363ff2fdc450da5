"""What a person does on the page, and what they see there."""

import base64
import json

from playwright.sync_api import expect

DESKTOP = {"viewport": {"width": 1280, "height": 800}}
PHONE = {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "has_touch": True}
GIVE_FILE = """(prompt, [type, name, mime, data]) => {
    const transfer = new DataTransfer();
    transfer.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], name, { type: mime }));
    const event = new Event(type, { bubbles: true }); // Firefox makes no ClipboardEvent with files
    prompt.dispatchEvent(Object.assign(event, { [type === "paste" ? "clipboardData" : "dataTransfer"]: transfer }));
}"""

# Firefox does not tell Playwright a request's body.
NOTE_REQUESTS = """const send = fetch;
window.fetch = (url, options) => {
    if (`${url}`.endsWith("/chat/completions")) noteRequest(options.body);
    return send(url, options);
};"""
PRESET = """(typed) => {
    for (const label of document.querySelectorAll("#option-form label")) {
        const text = typed[label.firstChild.data.trim()];
        if (text === undefined) continue;
        label.control.value = text;
        label.control.dispatchEvent(new Event("input", { bubbles: true }));
    }
}"""
COUNT_FILES = """async () => {
    const done = (request) => new Promise((resolve) => (request.onsuccess = () => resolve(request.result)));
    const [{ name }] = await indexedDB.databases();
    return done((await done(indexedDB.open(name))).transaction("files").objectStore("files").count());
}"""


class Visitor:
    def __init__(self, page, url):
        self.page = page
        self.requests = []  # the bodies of the chat requests that the page has sent
        self.prompt = page.get_by_role("textbox", name="Message")
        self.alert = page.get_by_role("alert")
        self.turns = page.get_by_role("article")
        self.questions = page.locator(".question p")
        self.answers = page.locator(".answer")
        self.attached = page.get_by_role("list", name="Attached files").get_by_role("listitem")
        self.chats = page.locator("#chat-list .open")
        page.expose_function("noteRequest", lambda body: self.requests.append(json.loads(body)))
        page.add_init_script(NOTE_REQUESTS)
        page.goto(url)

    def button(self, name):
        """The last of that name."""
        return self.page.get_by_role("button", name=name, exact=True).last

    def preset(self, **typed):
        """As `set_options`, without the time that the clicks take."""
        self.page.evaluate(PRESET, typed)

    def set_options(self, **typed):
        self.button("Options").click()
        for label, text in typed.items():
            self.page.get_by_label(label, exact=True).fill(text)
        self.button("Close the options").click()

    def give(self, name, data, mime="image/png", way="drop"):
        if way == "pick":
            with self.page.expect_file_chooser() as chooser:
                self.button("Attach").click()
            chooser.value.set_files({"name": name, "mimeType": mime, "buffer": data})
        else:
            self.prompt.evaluate(GIVE_FILE, [way, name, mime, base64.b64encode(data).decode()])

    def attach(self, *file, **how):
        count = self.attached.count()
        self.give(*file, **how)
        expect(self.attached).to_have_count(count + 1)
        expect(self.attached.last).not_to_contain_text("Loading")

    def delete(self, title):
        self.page.once("dialog", lambda dialog: dialog.accept())
        self.button(f"Delete {title}").click()

    def count_files(self):
        return self.page.evaluate(COUNT_FILES)

    def send(self, text):
        self.prompt.fill(text)
        self.button("Send").click()

    def ask(self, text):
        self.send(text)
        return self.answer()

    def answer(self):
        """The last answer once it has ended, as the model wrote it."""
        expect(self.button("Send")).to_be_enabled()
        expect(self.alert).to_be_empty()
        return self.copied("Copy the answer")

    def wait_for_words(self):
        expect(self.turns.last.locator(".speed")).to_contain_text("tokens")

    def copied(self, name):
        self.page.evaluate("document.getElementById('announcer').textContent = ''")
        self.button(name).click()
        expect(self.page.locator("#announcer")).to_have_text("Copied")
        return self.page.evaluate("navigator.clipboard.readText()")
