"""Chats in the browser's storage, before the page opens."""

import json
from pathlib import Path

# All that the page of c2017e8 had stored after three chats. Every later page must open it whole.
VERSION_1 = json.loads(Path(__file__).with_name("storage_version_1.json").read_text(encoding="utf-8"))
RESTORE = """async ({ localStorage: chats, indexedDB: { name, version, files } }) => {
    Object.assign(localStorage, chats);
    const opening = indexedDB.open(name, version);
    opening.onupgradeneeded = () => {
        const store = opening.result.createObjectStore("files");
        for (const id in files) store.put(Uint8Array.from(atob(files[id]), (c) => c.charCodeAt(0)).buffer, id);
    };
    await new Promise((resolve) => (opening.onsuccess = resolve));
}"""
FILL_STORAGE = """() => {
    const key = "mistral-serve:/:chat:c";
    for (let size = 1 << 23; size; size >>= 1) {
        try {
            localStorage[key] += " ".repeat(size);
        } catch {}
    }
}"""


def restore(visitor, storage):
    visitor.page.evaluate(RESTORE, storage)
    visitor.page.reload()


def chat_with(*answers, schema=None):
    """An answer is its text, or its fields."""
    turns = []
    for number, answer in enumerate(answers, 1):
        fields = {"text": answer} if isinstance(answer, str) else answer
        turn = {"id": str(number), "parent": str(number - 1), "text": "Well?", "files": []}
        whole = {"thoughts": "", "tokens": 9, "end": "stop"} | fields
        turns.append(turn | {"options": {"schema": schema}, "answer": whole})
    chat = {"version": 1, "id": "c", "used": 0, "options": {"max_tokens": "6"}, "draft": {"text": "", "files": []}}
    return chat | {"turns": turns, "last": turns[-1]["id"]}
