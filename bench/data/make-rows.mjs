// node make-rows.mjs FILE ROWS
// Writes seeded JSONL rows of about 2 KB: a fifth Chinese, 4% exact duplicates and 4% near duplicates of earlier rows.
// Prints how many are not duplicates, which is what a de-duplicator should keep.
import { closeSync, openSync, writeSync } from "node:fs";
import { uniformFloat64 } from "pure-rand/distribution/uniformFloat64";
import { xoroshiro128plus } from "pure-rand/generator/xoroshiro128plus";

const file = process.argv[2];
const rowCount = Number(process.argv[3]);
if (!file || !(rowCount > 0)) throw new Error("Usage: node make-rows.mjs FILE ROWS");

const generator = xoroshiro128plus(1);
const random = () => uniformFloat64(generator);
const randomInteger = (limit) => Math.floor(random() * limit);
const createArray = (length, make) => Array.from({ length }, (_, i) => make(i));

// As in real text, frequent words are short.
const randomLetters = (count) => createArray(count, () => "etaoinshrdlucmfwypvbgk"[randomInteger(22)]).join("");
const ENGLISH = {
  tokens: createArray(30_000, (rank) => randomLetters(2 + randomInteger(Math.log2(rank + 2) * 0.8))),
  separator: " ",
  length: 370,
};
const CHINESE = { tokens: createArray(5000, (i) => String.fromCharCode(0x4e00 + i * 4)), separator: "", length: 610 };

/** Zipf's law. */
const sampleToken = ({ tokens }) => tokens[Math.floor(tokens.length ** random()) - 1];

function joinTokens(tokens, { separator }) {
  const punctuation = separator ? [",", ".", ".\n\n"] : ["，", "。", "。\n\n"];
  return tokens
    .map((token, i) => token + (i % 90 === 89 ? punctuation[2] : i % 9 === 8 ? punctuation[i % 2] : ""))
    .join(separator);
}

function createRow() {
  const language = random() < 0.2 ? CHINESE : ENGLISH;
  const sampleTokens = (count) => createArray(count, () => sampleToken(language));
  return {
    language,
    prompt: sampleTokens(15 + randomInteger(30)),
    story: sampleTokens(Math.round(language.length * (0.5 + random()))),
  };
}

/** One token in 200 is replaced, which leaves a Jaccard similarity of about 0.95. */
function createNearDuplicate({ story, ...row }) {
  return { ...row, story: story.map((token, i) => (i % 200 === 100 ? sampleToken(row.language) : token)) };
}

const output = openSync(file, "w");
const pool = [];
let distinctCount = 0;
for (let i = 0; i < rowCount; i++) {
  const uniform = pool.length > 0 ? random() : 1;
  const earlier = pool[randomInteger(pool.length)];
  const row = uniform < 0.04 ? earlier : uniform < 0.08 ? createNearDuplicate(earlier) : createRow();
  if (uniform >= 0.08) pool[distinctCount++ < 5000 ? pool.length : randomInteger(pool.length)] = row;
  const [instruction, answer] = [row.prompt, row.story].map((tokens) => joinTokens(tokens, row.language));
  writeSync(output, `${JSON.stringify({ instruction, answer })}\n`);
}
closeSync(output);
console.log(JSON.stringify({ rows: rowCount, distinct: distinctCount }));
