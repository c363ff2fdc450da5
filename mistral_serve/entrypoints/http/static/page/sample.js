// People paste a record like the one that they want, in place of a schema. It implies one.

const TYPES = ["array", "boolean", "integer", "null", "number", "object", "string"];
const SHAPES = ["$ref", "allOf", "anyOf", "const", "enum", "oneOf", "properties", "schema"];

const typeOf = (value) => (value === null ? "null" : Array.isArray(value) ? "array" : typeof value);
const isObject = (value) => typeOf(value) === "object";
const hasType = ({ type }) => [type].flat().every((name) => TYPES.includes(name));
const isMistyped = (value) => "type" in value && Object.keys(value).every((key) => ["type", "items"].includes(key));
const isSchema = (value) => isObject(value) && (hasType(value) || isMistyped(value) || SHAPES.some((key) => key in value));

/** As text, or nothing if `text` is no sample. */
export function impliedSchema(text) {
  try {
    const sample = JSON.parse(text);
    if (typeof sample !== "object" || !Object.keys(sample).length || isSchema(sample)) return;
    return JSON.stringify(schemaFor([sample]), null, 2);
  } catch {} // not JSON, which the panel says
}

/** One that all these values fit. A value that is a type's name, or a schema, is taken at its word. */
function schemaFor(values) {
  if (!values.length) return {};
  if (isObject(values[0]) && hasType(values[0])) return values[0];
  const types = [...new Set(values.map((value) => (TYPES.includes(value) ? value : typeOf(value))))];
  if (`${types}` === "null") types.unshift("string");
  const schema = { type: types.length > 1 ? types : types[0] };
  const [lists, objects] = [values.filter(Array.isArray), values.filter(isObject)];
  if (lists.length) schema.items = schemaFor(lists.flat());
  if (!objects.length) return schema;
  const names = [...new Set(objects.flatMap(Object.keys))];
  const under = (name) => objects.filter((each) => Object.hasOwn(each, name)).map((each) => each[name]);
  const properties = Object.fromEntries(names.map((name) => [name, schemaFor(under(name))]));
  return { ...schema, properties, required: names.filter((name) => under(name).length === objects.length) };
}
