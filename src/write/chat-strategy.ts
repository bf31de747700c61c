// The strategy for chat-only APIs. One request lists all of a plan's candidates for an aspect.

import type { ChatModel, ChatRequest } from "../clients/types.ts";
import type { Draft } from "../method/format.ts";
import type { Plan } from "../method/prompt.ts";
import { mapFailFast } from "../util/abort.ts";
import { range } from "../util/numbers.ts";
import { deriveSeed } from "../util/random.ts";
import { createDraftingMessages, createOptionsMessages } from "./prompts.ts";
import {
  branchTextPlans,
  createDraft,
  type PlanningSettings,
  type WriterStrategy,
  type WriteTask,
} from "./strategy.ts";

/** Longer lists grow repetitive. */
const MAX_OPTIONS_PER_REQUEST = 16;
const JSON_STRING = /"(?:[^"\\\p{Cc}]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"(\s*:)?/gu;

/** The complete strings of a JSON array in `reply`, which may be fenced or truncated. */
export function parseOptions(reply: string): string[] {
  const list = reply.slice(reply.includes("[") ? reply.indexOf("[") : reply.length);
  const values = [...list.matchAll(JSON_STRING)].filter(([, colon]) => !colon);
  const options = values.map(([literal]): string => JSON.parse(literal).trim()).filter(Boolean);
  if (options.length === 0) throw new Error("the reply contains no JSON list of options");
  return options;
}

function createOptionsSchema(count: number): Record<string, unknown> {
  const options = { type: "array", items: { type: "string" }, minItems: count, maxItems: count };
  return { type: "object", properties: { options }, required: ["options"], additionalProperties: false };
}

/** The options that arrived, and the reason if there are fewer than were requested. */
interface OptionList {
  options: string[];
  failure?: string;
}

function generatePlans(
  chat: ChatModel,
  { prompt, aspects, seed, signal, onCount }: WriteTask,
  planning: PlanningSettings,
): ReturnType<typeof branchTextPlans> {
  return branchTextPlans(planning, async (plans, aspect, count) => {
    const avoidedOptions = (planning.avoid ?? []).flatMap((plan) => plan[aspect.tag] ?? []);

    async function requestOptions(plan: Plan, signal: AbortSignal, parent: number): Promise<OptionList> {
      const options: string[] = [];
      // Request the remainder if a reply has too few options.
      while (options.length < count) {
        const requestedCount = Math.min(count - options.length, MAX_OPTIONS_PER_REQUEST);
        const excludedOptions = [...avoidedOptions, ...options].slice(-2 * MAX_OPTIONS_PER_REQUEST);
        const request: ChatRequest<string[]> = {
          ...planning.planSampling,
          messages: createOptionsMessages(prompt, { plan, aspects, aspect }, requestedCount, excludedOptions),
          schema: createOptionsSchema(requestedCount),
          maxTokens: (requestedCount + 1) * planning.aspectTokens,
          allowReasoningTokens: true,
          seed: deriveSeed(seed, aspect.tag, parent, options.length),
          accept: ({ text }) => parseOptions(text),
          onCount,
        };
        const result = await chat.ask(request, signal);
        if (result.failure !== undefined) return { options, failure: result.failure };
        options.push(...result.value.slice(0, requestedCount));
      }
      return { options };
    }

    const lists = await mapFailFast(plans, requestOptions, signal);
    if (lists.every(({ options }) => options.length === 0)) throw new Error(`${chat.name}: ${lists[0].failure}`);
    // A missing option is an invalid candidate. A plan that has no valid one leaves the aspect empty.
    return lists.map(({ options }) =>
      range(count).map((index) => ({ text: options[index] ?? "", closed: index < options.length })),
    );
  });
}

/** A request that fails, such as one that a content filter stops, affects only its own draft. */
export function createChatStrategy(chat: ChatModel): WriterStrategy {
  return {
    trained: false,
    async write(task) {
      const { prompt, aspects, planning, maxTokens, onDraft, onCount } = task;
      const { plans, rounds } = planning
        ? await generatePlans(chat, task, planning)
        : { plans: range(task.n).map(() => ({})), rounds: [] };
      const requests = plans.map(
        (plan, index): ChatRequest<Draft> => ({
          ...task.sampling,
          messages: createDraftingMessages(prompt, plan, aspects),
          maxTokens,
          allowReasoningTokens: true,
          seed: deriveSeed(task.seed, index),
          accept: ({ text, stop }) => createDraft(plan, text, stop === "length"),
          onText: onDraft && ((text) => onDraft(index, createDraft(plan, text, false))),
          onCount,
        }),
      );
      const results = await mapFailFast(requests, (request, signal) => chat.ask(request, signal), task.signal);
      if (results.every(({ failure }) => failure !== undefined)) throw new Error(`${chat.name}: ${results[0].failure}`);
      const drafts = results.map((result, index) =>
        result.failure === undefined
          ? result.value
          : { ...createDraft(plans[index], "", false), problem: result.failure },
      );
      return { drafts, rounds };
    },
  };
}
