// The strategy for models whose reply can be prefilled. Each aspect's label is prefilled, and the model continues it.
import type { Completion, TextModel, TextRequest } from "../clients/text-model.ts";
import type { Aspect } from "../method/aspects.ts";
import {
  type Draft,
  type Format,
  formatAspectBody,
  formatAspectOpening,
  getClosingTag,
  getLabel,
  getLabelSeparator,
  listTags,
  parseDraft,
  type Segment,
  splitByTags,
  THINK,
  THINK_OPENING,
} from "../method/format.ts";
import { type Message, type Plan, toMessages } from "../method/prompt.ts";
import { detectLanguage } from "../method/text.ts";
import { parseUnplannedReply } from "../method/think-block.ts";
import { SettingError } from "../util/errors.ts";
import { range } from "../util/numbers.ts";
import { deriveSeed } from "../util/random.ts";
import { resampleIfPlanCopied } from "./plan-copying.ts";
import { createDraftingMessages, createPlanningMessages } from "./prompts.ts";
import {
  branchTextPlans,
  type GeneratedDrafts,
  type PlanningSettings,
  type WriterStrategy,
  type WriteTask,
} from "./strategy.ts";

type CompletionPrompt = Pick<TextRequest, "messages" | "prefill" | "stopTexts" | "tags">;

/** Builds one prompt's requests for a kind of model, and parses the completions. */
interface PromptStrategy {
  createAspectPrompt(plan: Plan, aspect: Aspect): CompletionPrompt;
  isClosed(completion: Completion, aspect: Aspect): boolean;
  /** `plan` is absent for plain sampling. */
  createDraftPrompt(plan?: Plan): CompletionPrompt;
  parseDraft(plan: Plan | undefined, text: string, cut: boolean): Draft;
  /** The model was not trained to keep the plan out of the answer. */
  mayCopyPlan?: true;
}

/** For a model that was trained on the tagged format. */
function createTaggedPrompts({ prompt, aspects }: WriteTask): PromptStrategy {
  const language = detectLanguage(prompt.instruction);
  const format: Format = { layout: "plan+reasoning", aspects };
  const sharedFields = { messages: toMessages(prompt), tags: listTags(format) };
  const renderPlan = (plan: Plan): Segment[] => [
    ...THINK_OPENING,
    ...aspects
      .slice(0, Object.keys(plan).length)
      .flatMap((aspect) => [
        ...formatAspectOpening(aspect, language),
        ...formatAspectBody(aspect, language, plan[aspect.tag]),
      ]),
  ];
  return {
    createAspectPrompt: (plan, aspect) => ({
      ...sharedFields,
      prefill: [...renderPlan(plan), ...formatAspectOpening(aspect, language)],
      stopTexts: [...new Set([getClosingTag(aspect), THINK.close, ...sharedFields.tags])],
    }),
    isClosed: ({ stopText }, aspect) => stopText === getClosingTag(aspect),
    createDraftPrompt: (plan) => ({ ...sharedFields, prefill: plan ? renderPlan(plan) : [] }),
    parseDraft: (plan, text, cut) =>
      parseDraft([...(plan ? renderPlan(plan) : []), ...splitByTags(text, sharedFields.tags)], format, cut),
  };
}

/** For any other model: one chat generates the plan, a line per aspect, and a second chat generates the answer. */
function createInstructPrompts({ prompt, aspects }: WriteTask, thinkBlock: readonly Segment[]): PromptStrategy {
  const language = detectLanguage(prompt.instruction);
  const messages = createPlanningMessages(prompt, aspects);
  function renderLine(aspect: Aspect, text: string): Segment[] {
    const label = getLabel(aspect, language);
    return [label, getLabelSeparator(label) + text, "\n"];
  }
  return {
    createAspectPrompt(plan, aspect) {
      const previousLines = aspects
        .slice(0, aspects.indexOf(aspect))
        .flatMap((previous) => renderLine(previous, plan[previous.tag]));
      return { messages, prefill: [...thinkBlock, ...previousLines, getLabel(aspect, language)], stopTexts: ["\n"] };
    },
    isClosed: ({ stop }) => stop === "stop",
    createDraftPrompt: (plan = {}) => ({
      messages: createDraftingMessages(prompt, plan, aspects),
      prefill: thinkBlock,
    }),
    parseDraft: (plan, text, cut) => ({ ...parseUnplannedReply(text, cut), plan: plan ?? {} }),
    mayCopyPlan: true,
  };
}

/** Returns `completions`, or throws if all of them failed. */
function requireAnySuccess(completions: Completion[][]): Completion[][] {
  if (completions.flat().some(({ failure }) => failure === undefined)) return completions;
  throw new Error(`Every request to the server failed: ${completions[0][0].failure}`);
}

async function generateDrafts(prompts: PromptStrategy, model: TextModel, task: WriteTask): Promise<GeneratedDrafts> {
  const { n, seed, planning, signal, onCount, onDraft } = task;

  function generatePlans(planning: PlanningSettings): ReturnType<typeof branchTextPlans> {
    return branchTextPlans(planning, async (plans, aspect, count) => {
      const requests = plans.map((plan, parent) => ({
        ...prompts.createAspectPrompt(plan, aspect),
        ...planning.planSampling,
        seeds: range(count).map((child) => deriveSeed(seed, aspect.tag, parent, child)),
        maxTokens: planning.aspectTokens,
        onCount,
      }));
      return requireAnySuccess(await model(requests, signal)).map((group) =>
        group.map((completion) => ({ text: completion.text.trim(), closed: prompts.isClosed(completion, aspect) })),
      );
    });
  }

  // Plain sampling is one request with n seeds. Branching is n requests with one seed each.
  const { plans, rounds } = planning ? await generatePlans(planning) : { plans: [undefined], rounds: [] };
  const requests = plans.map(
    (plan, index): TextRequest => ({
      ...prompts.createDraftPrompt(plan),
      ...task.sampling,
      seeds: range(n / plans.length).map((i) => deriveSeed(seed, index, i)),
      maxTokens: task.maxTokens,
      onText: onDraft && ((i, text) => onDraft(index + i, prompts.parseDraft(plan, text, false))),
      onCount,
    }),
  );
  const completions =
    planning && prompts.mayCopyPlan
      ? await resampleIfPlanCopied(model, requests, plans as Plan[], task)
      : await model(requests, signal);
  const drafts = requireAnySuccess(completions).flatMap((group, i) =>
    group.map(({ text, stop, failure }) => ({
      ...prompts.parseDraft(plans[i], text, stop === "length"),
      ...(failure !== undefined && { problem: failure }),
    })),
  );
  return { drafts, rounds };
}

/** An empty think block, since the plan replaces a reasoning model's thinking. */
const EMPTY_THINK_BLOCK: Segment[] = [{ tag: THINK.open }, "\n\n", { tag: THINK.close }, "\n\n"];
const PROBE_MESSAGES: Message[] = [{ role: "user", content: "Write a short poem about the sea." }];

/** Probes with one short greedy completion to detect tagged plans and, with `prefillsThink`, a think block. */
export async function openPrefixStrategy(
  model: TextModel,
  options: { trained?: boolean; prefillsThink: boolean; aspects: readonly Aspect[]; signal?: AbortSignal },
): Promise<WriterStrategy> {
  const tags = listTags({ layout: "plan", aspects: options.aspects });
  const probe: TextRequest = { messages: PROBE_MESSAGES, prefill: [], seeds: [0], temperature: 0, maxTokens: 12, tags };
  const { text } = options.trained ? { text: "" } : requireAnySuccess(await model([probe], options.signal))[0][0];
  const firstTag = text.match(/^\s*<think>\s*<([a-z][\w-]*)>/)?.[1];
  const trained = options.trained ?? firstTag !== undefined;
  const thinkBlock = options.prefillsThink || text.trimStart().startsWith(THINK.open) ? EMPTY_THINK_BLOCK : [];
  return {
    trained,
    async write(task) {
      if (trained && firstTag && firstTag !== task.aspects[0].tag) {
        throw new SettingError(
          `This model's plans start with <${firstTag}>: set aspects to those that it was trained on; the first is now <${task.aspects[0].tag}>`,
        );
      }
      return generateDrafts(trained ? createTaggedPrompts(task) : createInstructPrompts(task, thinkBlock), model, task);
    },
  };
}
