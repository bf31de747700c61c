import { expect, onTestFinished, test } from "vitest";
import { embed, equivalent, openEmbedder } from "../../src/index.ts";
import { computeMaxError, local, readFixture, TOLERANCE } from "../scoring/helpers.ts";

const MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2";

test("the small default gives the pooled window vectors of sentence-transformers", async () => {
  const { texts, vectors } = await readFixture("minilm.json");
  expect(computeMaxError(await embed({ embedder: MULTILINGUAL, texts, local }), vectors)).toBeLessThan(TOLERANCE);
});

test("an English embedder rejects other scripts, which the small default reads", async () => {
  const texts = [
    "老人每天清晨走到河边，把昨夜折好的纸船放进水里。",
    "Старик каждое утро выходил к реке.",
    "노인은 매일 아침 강가로 걸어갔다.",
    "老人は毎朝川辺まで歩いた。",
    "كان العجوز يمشي إلى النهر كل صباح.",
    "बूढ़ा आदमी हर सुबह नदी तक जाता था।",
    "ชายชราเดินไปที่แม่น้ำทุกเช้า",
  ];
  const english = await openEmbedder({ embedder: "sentence-transformers/all-MiniLM-L6-v2", local });
  onTestFinished(english.close);
  for (const text of texts) await expect(english.embed([text])).rejects.toThrow("cannot read the text");
  expect(await english.embed(["What does 雨伞 mean?", "Zoë’s café ☕", "🙂"])).toHaveLength(3);
  expect(await embed({ embedder: MULTILINGUAL, texts, local })).toHaveLength(texts.length);
});

test("the default equivalence distinguishes a paraphrase from a different idea", async () => {
  const idea = "A lighthouse keeper finds a message in a bottle from his younger self.";
  const pairs = [
    [idea, "The keeper of a lighthouse finds a bottled message written by his younger self."],
    [idea, "Two rival bakers are locked in a shop overnight and must share the last bag of flour."],
    ["老人每天清晨走到河边，把纸船放进水里。", "每天早上，老人都到河边把纸船放入水中。"],
    ["老人每天清晨走到河边，把纸船放进水里。", "火车停在雪原上，孩子数着窗外的狼。"],
  ] as const;
  expect(await equivalent({ prompt: { instruction: "Pitch a story." }, pairs, local })).toEqual([
    true,
    false,
    true,
    false,
  ]);
});
