// The `diversity` command: measures how much the answers to each prompt differ.
import { z } from "zod";
import type { DataSourceInput } from "../data/records/source.ts";
import { type RawDraft, selectAnswers } from "../method/answers.ts";
import type { Prompt } from "../method/prompt.ts";
import { computeLexicalDiversity, EAD_SETTINGS } from "../metrics/lexical.ts";
import type { Estimate } from "../metrics/statistics.ts";
import { ModelRegistry } from "../registry/model-registry.ts";
import type { RegistryOptions } from "../registry/types.ts";
import { omitNonFinite } from "../run/metrics.ts";
import { equivalenceSchema, modelSchema } from "../scoring/settings.ts";
import { InputError } from "../util/errors.ts";
import { sum } from "../util/numbers.ts";
import type { JobOptions } from "../util/progress.ts";
import { validate } from "../util/validation.ts";
import { computeEmbeddingDiversity, partitionAnswers } from "./harness/group-metrics.ts";
import { readGroups } from "./harness/groups.ts";
import type { PromptResult } from "./harness/results.ts";
import { summarizeModels } from "./summary.ts";

const modelsSchema = z.object({ embedder: modelSchema.optional(), equivalence: equivalenceSchema.optional() });

/** Emb requires `embedder`, and classes require `equivalence`. Without them no model is loaded or downloaded. */
export interface DiversityOptions extends JobOptions, Pick<RegistryOptions, "local">, z.input<typeof modelsSchema> {
  /** A file, directory or data set, or the groups themselves. */
  texts: DataSourceInput | readonly { prompt: string; answers: readonly (string | RawDraft)[] }[];
}

export interface DiversityResult {
  prompts: number;
  answers: number;
  /** Means over prompts. */
  metrics: Record<string, Estimate>;
  setup: Record<string, string>;
  /** `id` is the prompt. */
  perPrompt: PromptResult[];
}

export async function diversity(options: DiversityOptions): Promise<DiversityResult> {
  const { texts, signal, onProgress } = options;
  const models = validate(options, modelsSchema, "diversity");
  const inputs: { prompt: Prompt; drafts: readonly (string | RawDraft)[] }[] = Array.isArray(texts)
    ? texts.map(({ prompt, answers }) => ({ prompt: { instruction: prompt }, drafts: answers }))
    : await readGroups(texts as DataSourceInput, options);
  const allGroups = inputs.map(({ prompt, drafts }) => ({ prompt, answers: selectAnswers(drafts) }));
  const groups = allGroups.filter(({ answers }) => answers.length > 1);
  if (groups.length === 0)
    throw new InputError(`Diversity needs a prompt with at least two answers; none of ${allGroups.length} has two`);
  const warn = (message: string): void => onProgress?.({ type: "warning", message });
  const excludedCount = sum(inputs.map(({ drafts }, i) => drafts.length - allGroups[i].answers.length));
  if (excludedCount > 0) warn(`Left out ${excludedCount} empty or malformed answers`);
  if (groups.length < allGroups.length)
    warn(`Left out ${allGroups.length - groups.length} prompts with fewer than two answers`);
  const groupSizes = groups.map(({ answers }) => answers.length);
  if (new Set(groupSizes).size > 1)
    warn("The prompts have different numbers of answers; all but Emb depend on that number");

  await using registry = new ModelRegistry(options);
  const embedder = models.embedder ? await registry.openEmbedder(models.embedder) : undefined;
  const equivalence = models.equivalence && (await registry.openEquivalence(models.equivalence));
  const perPrompt: PromptResult[] = [];
  for (const { prompt, answers } of groups) {
    signal?.throwIfAborted();
    // Vectors are cached by prompt object. The copy releases them when the group is done.
    const group = { prompt: { ...prompt }, answers };
    const emb = embedder && (await computeEmbeddingDiversity(embedder, group.answers, signal, group.prompt));
    const classCount = equivalence && new Set(await partitionAnswers(equivalence, group, signal)).size;
    const values = omitNonFinite({ emb, classes: classCount, ...computeLexicalDiversity(group.answers) });
    const done = perPrompt.push({ id: group.prompt.instruction, values });
    if (embedder || equivalence)
      onProgress?.({ type: "progress", task: "Measuring", done, total: groups.length, unit: "steps" });
  }
  const setup = {
    ead: EAD_SETTINGS,
    ...(embedder && { embedder: embedder.name }),
    ...(equivalence && { equivalence: equivalence.name }),
  };
  const [{ metrics }] = summarizeModels([{ model: "", perPrompt }]);
  return { prompts: groups.length, answers: sum(groupSizes), metrics, setup, perPrompt };
}
