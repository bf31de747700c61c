// Prompts that ask a model without a cold start for plans, and for answers that follow them.
import { type Aspect, DEFAULT_ASPECTS } from "../method/aspects.ts";
import { getLabel, getLabelSeparator } from "../method/format.ts";
import { formatTranscript, type Message, type Plan, type Prompt, toMessages } from "../method/prompt.ts";
import { detectLanguage, type Language } from "../method/text.ts";

interface PromptTexts {
  systemPrompt: string;
  /** Few-shot requests and plans. A small model learns brevity from examples, not from instructions. */
  examples: [string, Plan][];
  /** Introduces the plan, which precedes the request. */
  planIntroduction: string;
  fullStop: string;
}

const PROMPT_TEXTS: Record<Language, PromptTexts> = {
  en: {
    systemPrompt: "Plan a reply to each request. Give one short, concrete choice on each line.",
    examples: [
      [
        "Write a story about a key.",
        {
          goal: "Move readers with a pilot who digs up her old key",
          info: "Marta, seventy, in a Lisbon garden",
          struct: "The find, a memory, then a choice",
          lang: "Quiet, plain and a little wry",
          pres: "Ends on one sharp image",
        },
      ],
      [
        "Suggest a hobby.",
        {
          goal: "Recommend beekeeping to a tired office worker",
          info: "Two hives on a city roof",
          struct: "The pick first, then one reason",
          lang: "Brisk and cheerful, like a friend",
          pres: "Feels like a small dare",
        },
      ],
      [
        "Name a musical instrument.",
        {
          goal: "Name the oboe for a curious child",
          info: "It tunes the whole orchestra",
          struct: "The name, then one odd fact",
          lang: "Simple words in a bright voice",
          pres: "One line, easy to remember",
        },
      ],
      [
        "Write a poem about noon.",
        {
          goal: "Make farmers smile at a goat asleep on a tractor",
          info: "Hot metal, flies and a stalled harvest",
          struct: "Three pictures, then a twist",
          lang: "Playful, with short rhymes",
          pres: "Reads like a nursery song",
        },
      ],
    ],
    planIntroduction: "Ideas to use: ",
    fullStop: ". ",
  },
  zh: {
    systemPrompt: "为每个请求构思一个回答。每行写一个简短、具体的选择。",
    examples: [
      [
        "写一个关于钥匙的故事。",
        {
          goal: "用老船长挖出旧钥匙的故事打动游子",
          info: "七十岁的阿海，在泉州的老院子里",
          struct: "先写发现，再写回忆，最后做出选择",
          lang: "平静朴素，略带一点自嘲",
          pres: "用一个鲜明的画面收尾",
        },
      ],
      [
        "推荐一个爱好。",
        {
          goal: "向疲惫的上班族推荐养蜂",
          info: "城市楼顶上的两只蜂箱",
          struct: "先说推荐什么，再给一个理由",
          lang: "轻快热情，像朋友聊天一样",
          pres: "短短两行，读来像一个挑战",
        },
      ],
    ],
    planIntroduction: "可用的构思：",
    fullStop: "。",
  },
};

export const isDefaultAspect = ({ tag, label }: Aspect): boolean =>
  DEFAULT_ASPECTS.some((aspect) => aspect.tag === tag && aspect.label === label);

function formatPlan(plan: Plan, aspects: readonly Aspect[], language: Language): string {
  const filledAspects = aspects.filter(({ tag }) => Object.hasOwn(plan, tag) && plan[tag]);
  const labels = filledAspects.map((aspect) => getLabel(aspect, language));
  return filledAspects.map(({ tag }, i) => labels[i] + getLabelSeparator(labels[i]) + plan[tag]).join("\n");
}

/** Messages that request a plan, one labelled aspect per line. Only the last message depends on the request. */
export function createPlanningMessages(prompt: Prompt, aspects: readonly Aspect[]): Message[] {
  const language = detectLanguage(prompt.instruction);
  const { systemPrompt, examples } = PROMPT_TEXTS[language];
  const customAspects = aspects.filter((aspect) => aspect.description && !isDefaultAspect(aspect));
  const descriptions = customAspects.map((aspect) => `${getLabel(aspect, language)} ${aspect.description}`);
  const exampleAspects = aspects.every(isDefaultAspect) ? aspects : DEFAULT_ASPECTS;
  return [
    { role: "system", content: [systemPrompt, ...descriptions].join("\n") },
    ...examples.flatMap(([instruction, plan]): Message[] => [
      { role: "user", content: instruction },
      { role: "assistant", content: formatPlan(plan, exampleAspects, language) },
    ]),
    { role: "user", content: formatTranscript(prompt) },
  ];
}

/**
 * Messages that request the answer. The plan is joined into prose, because a small model imitates a list of fields.
 * The request comes last, because such a model follows the latest instruction. Default aspects need no labels.
 */
export function createDraftingMessages(prompt: Prompt, plan: Plan, aspects: readonly Aspect[]): Message[] {
  const language = detectLanguage(prompt.instruction);
  const { planIntroduction, fullStop } = PROMPT_TEXTS[language];
  const sentences = aspects
    .filter(({ tag }) => Object.hasOwn(plan, tag) && plan[tag])
    .map((aspect) => (isDefaultAspect(aspect) ? plan[aspect.tag] : formatPlan(plan, [aspect], language)))
    .map((text) => text.replace(/[.。]$/, "") + fullStop);
  const preamble = sentences.length > 0 ? `${planIntroduction}${sentences.join("").trimEnd()}\n\n` : "";
  return toMessages({ ...prompt, instruction: preamble + prompt.instruction });
}

/** Messages that request `count` options for `aspect` that are not in `excludedOptions`. */
export function createOptionsMessages(
  prompt: Prompt,
  { plan, aspects, aspect }: { plan: Plan; aspects: readonly Aspect[]; aspect: Aspect },
  count: number,
  excludedOptions: readonly string[],
): Message[] {
  const language = detectLanguage(prompt.instruction);
  const filledAspects = formatPlan(plan, aspects, language);
  const parts = [
    `You are planning a reply to this request:\n\n${formatTranscript(prompt)}`,
    filledAspects && `Settled so far:\n${filledAspects}`,
    `Next to settle is "${getLabel(aspect, language)}" ${aspect.description ?? ""}`.trim(),
    excludedOptions.length > 0 &&
      `These are taken, so go elsewhere:\n${excludedOptions.map((text) => `- ${text}`).join("\n")}`,
    `List ${count} good options for it, as unlike each other as you can. Each is one concrete phrase of 5 to 20 ` +
      'words, in the language of the request. Reply with JSON alone: {"options": [...]}',
  ];
  return [{ role: "user", content: parts.filter(Boolean).join("\n\n") }];
}
