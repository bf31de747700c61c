// Which modules adapter_config.json selects, by the rules of PEFT's `check_target_module_exists`.
import { FormatError } from "../../util/errors.ts";
import { range } from "../../util/numbers.ts";
import type { PeftConfig } from "../config/adapter-config.ts";

const PROJECTIONS = [
  ...["q", "k", "v", "o"].map((name) => `self_attn.${name}_proj`),
  ...["gate", "up", "down"].map((name) => `mlp.${name}_proj`),
];

/** The modules, in a model of `layerCount` layers, for which the adapter must have weights. */
export function listTargetModules(config: PeftConfig, layerCount: number): string[] {
  const targets = config.target_modules ?? [];
  const layerIndices = [config.layers_to_transform ?? []].flat();
  const layerPatterns = [config.layers_pattern || []].flat();

  function matchesRegex(setting: string, pattern: string, text: string): boolean {
    try {
      return new RegExp(`^(?:${pattern})$`).test(text);
    } catch (cause) {
      throw new FormatError(`${config.file}: ${setting} is not a regular expression: ${pattern}`, { cause });
    }
  }

  /** A string is a regular expression; a list holds names and suffixes. */
  function matchesSetting(setting: string, selector: string | string[], module: string): boolean {
    if (typeof selector === "string") return matchesRegex(setting, selector, module);
    return selector.some((name) => module === name || module.endsWith(`.${name}`));
  }

  /** `layerIndex` is -1 for a module outside the decoder layers. */
  function isTargeted(module: string, layerIndex: number): boolean {
    if (config.exclude_modules && matchesSetting("exclude_modules", config.exclude_modules, module)) return false;
    if (typeof targets === "string" && targets.toLowerCase() === "all-linear") return layerIndex >= 0;
    if (!matchesSetting("target_modules", targets, module)) return false;
    // layers_to_transform restricts suffixes only, not full names or a regular expression.
    if (typeof targets === "string" || targets.includes(module) || layerIndices.length === 0) return true;
    const matchesLayerList = (pattern: string): boolean =>
      matchesRegex("layers_pattern", `(?:.*\\.)?${pattern}`, "model.layers");
    return layerIndices.includes(layerIndex) && (layerPatterns.length === 0 || layerPatterns.some(matchesLayerList));
  }

  const layerModules = range(layerCount).flatMap((layerIndex) =>
    PROJECTIONS.map((name) => `model.layers.${layerIndex}.${name}`).filter((module) => isTargeted(module, layerIndex)),
  );
  return [...layerModules, ...["model.embed_tokens", "lm_head"].filter((module) => isTargeted(module, -1))];
}
