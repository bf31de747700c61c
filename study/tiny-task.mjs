// Writes the generated task: a random two-layer model, its cold-start data, its prompts and its config.
import { mkdir, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { createRandom } from "../src/util/random.ts";
import { writeTinyModel } from "../test/tiny-model.ts";
import { ENDINGS, MOODS, SUBJECTS, WEAK_ENDING } from "./tiny-quality.mjs";

const FORMS = {
  rl: "poem story song letter tale verse note speech",
  tuning: "rhyme fable hymn riddle toast ballad sketch saying chant legend",
  eval: "lyric myth motto prayer ode joke blurb memo carol proverb",
};
const createPrompts = (forms) => forms.split(" ").map((form) => ({ instruction: `write a ${form}` }));

/** The plan decides the subject and the mood. Plans differ in length, as real ones do. */
function generateExamples() {
  const random = createRandom("tiny study");
  const pickRandom = (items) => items[Math.floor(random() * items.length)];
  return Array.from({ length: 2000 }, () => {
    const subject = pickRandom(Object.keys(SUBJECTS));
    const mood = pickRandom(Object.keys(MOODS));
    const ending = random() < 0.4 ? WEAK_ENDING : pickRandom(ENDINGS);
    return {
      ...pickRandom(Object.values(FORMS).flatMap(createPrompts)),
      plan: {
        idea: `tell about one ${subject}${pickRandom(["", "", " and what it does"])}`,
        voice: `use ${mood} plain words${pickRandom(["", "", " from start to end"])}`,
      },
      answer: `the ${pickRandom(MOODS[mood])} ${subject} ${pickRandom(SUBJECTS[subject])} ${ending}`,
    };
  });
}

export async function writeTinyTask(directory, promptSetName) {
  await mkdir(directory, { recursive: true });
  const rows = generateExamples();
  const writeJsonl = async (name, items) => {
    await writeFile(join(directory, `${name}.jsonl`), items.map((item) => `${JSON.stringify(item)}\n`).join(""));
    return join(directory, `${name}.jsonl`);
  };
  const model = await writeTinyModel({
    directory: join(directory, "model"),
    words: [...new Set(`${JSON.stringify(rows)} user assistant`.match(/[a-z]+/g))],
    // An adapter cannot scale the logits, so the base model's final norm must be large enough for confident predictions.
    edit: (name, data) => name.endsWith("model.norm.weight") && data.fill(5),
  });
  return {
    extends: "study",
    model,
    quality: { type: "module", path: join(import.meta.dirname, "tiny-quality.mjs") },
    sft: {
      data: await writeJsonl("cold-start", rows),
      epochs: 3,
      batchSize: 8,
      learningRate: 5e-3,
      tokenLearningRate: 1e-2,
    },
    rl: { prompts: await writeJsonl("rl", createPrompts(FORMS.rl)), steps: 60, promptsPerStep: 1, learningRate: 3e-4 },
    eval: [
      {
        benchmark: "custom",
        name: promptSetName,
        prompts: await writeJsonl(promptSetName, createPrompts(FORMS[promptSetName])),
        maxTokens: 64,
      },
    ],
  };
}
