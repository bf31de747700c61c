import { expect, test } from "vitest";
import { readExamples, score } from "../../src/index.ts";
import { mean } from "../../src/util/numbers.ts";

test("the fluency scorer ranks real answers above loops, echoes, off-topic text and fragments", async () => {
  const { rows } = await readExamples("data/starter/cold-start.jsonl");
  const examples = rows.map(({ example }) => example).filter((_, i) => i % 15 === 0 && i < 300);
  const variants = {
    real: ({ answer }) => answer,
    loop: ({ answer }) => `${answer.split(/\s+/).slice(0, 5).join(" ")} `.repeat(6),
    echo: ({ instruction }) => instruction,
    offTopic: (_, i) => examples[(i + 7) % examples.length].answer,
    scrap: () => "Ok.",
    shuffled: ({ answer }) => answer.split(/\s+/).sort().join(" "),
  };
  const items = Object.values(variants).flatMap((make) =>
    examples.map((prompt, i) => ({ prompt, answer: make(prompt, i) })),
  );
  const scores = await score({ items, quality: { type: "fluency", model: "HuggingFaceTB/SmolLM2-135M-Instruct" } });
  const wins = Object.keys(variants)
    .slice(1)
    .map((name, v) => [name, mean(examples.map((_, i) => Number(scores[i] > scores[(v + 1) * examples.length + i])))]);
  console.info("Share of prompts where the real answer wins:", Object.fromEntries(wins));
  for (const [name, share] of wins) expect(share, name).toBeGreaterThanOrEqual(0.8);
});
