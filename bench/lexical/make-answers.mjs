// node make-answers.mjs FILE [PROMPTS]: 16 answers of 1,000 made-up words to each prompt, with Zipf's frequencies.
import { closeSync, openSync, writeSync } from "node:fs";
import { createRandom } from "../../src/util/random.ts";

const [file, promptCount = 1000] = process.argv.slice(2);
const ANSWER_COUNT = 16;
const WORD_COUNT = 1000;
const VOCABULARY_SIZE = 30_000;
const random = createRandom("answers");
const sampleLetter = () => String.fromCharCode(97 + Math.floor(26 * random()));
const vocabulary = Array.from({ length: VOCABULARY_SIZE }, (_, rank) =>
  Array.from({ length: 2 + Math.floor(Math.log10(rank + 1) + 2 * random()) }, sampleLetter).join(""),
);

function sampleWord() {
  const baseWord = vocabulary[Math.floor(VOCABULARY_SIZE ** random()) - 1];
  const chance = random();
  if (chance < 0.06) return `${baseWord}.`;
  if (chance < 0.12) return baseWord[0].toUpperCase() + baseWord.slice(1);
  return chance < 0.13 ? `${baseWord}’s` : baseWord;
}

const fileDescriptor = openSync(file, "w");
for (let i = 0; i < promptCount; i++) {
  const answers = Array.from({ length: ANSWER_COUNT }, () => Array.from({ length: WORD_COUNT }, sampleWord).join(" "));
  writeSync(fileDescriptor, `${JSON.stringify({ prompt: `Prompt ${i}`, answers })}\n`);
}
closeSync(fileDescriptor);
