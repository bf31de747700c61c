import { z } from "zod";

export const aspectSchema = z.strictObject({
  tag: z
    .string()
    .regex(/^[a-z][a-z0-9_-]*$/, "use lower-case letters, digits, - and _")
    .refine((tag) => tag !== "think", "the tag think is reserved"),
  /** Forced after the opening tag. */
  label: z.string(),
  /** The same for Chinese prompts. Default: `label`. */
  chineseLabel: z.string().optional(),
  /** What the aspect decides, for teachers and for models that had no cold start. Default: `label`. */
  description: z.string().optional(),
});

export type Aspect = z.infer<typeof aspectSchema>;

export const DEFAULT_ASPECTS: Aspect[] = [
  {
    tag: "goal",
    label: "Goal and audience:",
    chineseLabel: "目标与受众：",
    description: "what the piece is for, and for whom",
  },
  {
    tag: "info",
    label: "Information and perspective:",
    chineseLabel: "信息与视角：",
    description: "what goes in, and from whose point of view",
  },
  {
    tag: "struct",
    label: "Structure and logic:",
    chineseLabel: "结构与逻辑：",
    description: "the order and logic of the parts",
  },
  {
    tag: "lang",
    label: "Language and style:",
    chineseLabel: "语言与风格：",
    description: "tone, vocabulary and style",
  },
  {
    tag: "pres",
    label: "Presentation and experience:",
    chineseLabel: "呈现与体验：",
    description: "how it is laid before the reader, and the effect sought",
  },
];

export const aspectsSchema = z
  .array(aspectSchema)
  .min(1)
  .refine((aspects) => new Set(aspects.map(({ tag }) => tag)).size === aspects.length, "a tag is used twice");
