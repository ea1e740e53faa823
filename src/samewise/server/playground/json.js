// JavaScript rounds integers above 2^53, and a seed may be one. So no number passes through a Number on its way.

const TOKEN = /"(?:[^"\\]|\\.)*"|[{}[\],:]|[^\s"{}[\],:]+/g;
const BIG = "\0integer";

/** As JSON.parse, with a BigInt for each integer that may not fit a Number. */
export function parse(text) {
  const marked = text.replace(TOKEN, (token) => (/^-?\d{16,}$/.test(token) ? JSON.stringify({ [BIG]: token }) : token));
  return JSON.parse(marked, (_, value) => (value?.[BIG] ? BigInt(value[BIG]) : value));
}

export function show(value) {
  return typeof value === "bigint" ? `${value}` : JSON.stringify(value, (_, v) => (typeof v === "bigint" ? `${v}` : v));
}

/** The name and the JSON text of each member of a valid JSON object, also where a name comes twice. */
export function membersOf(text) {
  const members = [];
  let depth = 0, previous, name, start;
  for (const { 0: token, index } of text.matchAll(TOKEN)) {
    if (depth === 1 && token === ":") [name, start] = [JSON.parse(previous), index + 1];
    if (depth === 1 && start && (token === "," || token === "}")) members.push([name, text.slice(start, index).trim()]);
    if (token === "{" || token === "[") depth++;
    if (token === "}" || token === "]") depth--;
    previous = token;
  }
  return members;
}

/** The reverse of membersOf. */
export function objectOf(members) {
  return `{\n${[...members].map(([name, text]) => `  ${JSON.stringify(name)}: ${text}`).join(",\n")}\n}`;
}
