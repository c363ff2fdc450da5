// JSON as the model wrote it. JSON.parse would drop a repeated key, sort keys that are numbers, drop the last digit
// of 12.50, and round a long invoice number.
//
//   node: { name, score } and either { text, absent } or { parts, isList }

const LEXEME = /"(?:[^"\\]|\\.)*"|[^\s"[\]{},:]+|[[\]{}]/g;

/** `scores` are by JSON Pointer. Returns nothing if the text is not JSON. */
export function readRecord(text, scores) {
  try {
    JSON.parse(text);
  } catch {
    return;
  }
  const record = read(text.match(LEXEME).reverse());
  addScores(record, "", scores);
  return record;
}

function read(lexemes) {
  const first = lexemes.pop();
  if (first !== "[" && first !== "{") {
    const absent = first === "null" || /^" *"$/.test(first);
    return { text: first.startsWith('"') && !absent ? JSON.parse(first) : first, absent };
  }
  const [parts, isList] = [[], first === "["];
  while (lexemes.at(-1) !== "]" && lexemes.at(-1) !== "}") {
    parts.push({ name: isList ? `${parts.length}` : JSON.parse(lexemes.pop()), ...read(lexemes) });
  }
  const last = lexemes.pop();
  return parts.length ? { parts, isList } : { text: first + last, absent: true };
}

/** Of a repeated key, the server scores the last value. */
function addScores(node, pointer, scores) {
  node.score = scores[pointer];
  for (const [name, part] of new Map(node.parts?.map((each) => [each.name, each]))) {
    addScores(part, `${pointer}/${name.replaceAll("~", "~0").replaceAll("/", "~1")}`, scores);
  }
}
