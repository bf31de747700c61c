// A PEFT adapter. The rows of the tags and of the end of turn are PEFT's trainable tokens.
import { isAbsolute, join } from "node:path";
import { isEmbeddingWeight } from "../engine/local/model.ts";
import { PEFT_CONFIG, PEFT_WEIGHTS } from "../model/config/adapter-config.ts";
import { PEFT_PREFIX } from "../model/peft/adapter.ts";
import { type FloatTensor, writeSafetensors } from "../model/safetensors/tensors.ts";
import { UnsupportedError } from "../util/errors.ts";
import { range } from "../util/numbers.ts";
import { formatJson, writeFiles } from "./output-directory.ts";
import type { QuantizationReport } from "./quantization.ts";
import { type ExportSource, listTensors, type TensorShape } from "./source.ts";
import { readLoraPair, readTensorChunks } from "./tensor-chunks.ts";
import { buildTokenizerFiles } from "./tokenizer.ts";

export async function writePeft(source: ExportSource, directory: string): Promise<QuantizationReport> {
  const { lora, full, located, config } = source;
  if (!lora) {
    const reason = full ? "was trained in full" : "is a full model";
    throw new UnsupportedError(
      `${located.checkpoint?.directory ?? located.pinnedName} ${reason}, so it has no adapter: use merged`,
    );
  }
  const { size } = source.renderer.tokenizer;
  // Padding rows are replaced too, unless the adapter has no token rows and so needs no trainable tokens.
  const ids = lora.tokens.length > 0 ? [...lora.tokens, ...range(config.vocabSize - size, size)] : [];
  const tensors: FloatTensor[] = [];
  const ranks = new Map<string, number>();
  for (const tensor of listTensors(source).filter(({ name }) => name.endsWith(".weight"))) {
    const module = tensor.name.slice(0, -".weight".length);
    const [outputSize, inputSize] = tensor.shape;
    const pair = await readLoraPair(source, module);
    if (pair) {
      ranks.set(module, pair.rank);
      tensors.push(
        { name: `${PEFT_PREFIX}${module}.lora_A.weight`, shape: [pair.rank, inputSize], data: pair.a },
        { name: `${PEFT_PREFIX}${module}.lora_B.weight`, shape: [outputSize, pair.rank], data: pair.b },
      );
    } else if (isEmbeddingWeight(tensor.name) && ids.length > 0) {
      const name = `${PEFT_PREFIX}${module}.token_adapter.trainable_tokens_delta`;
      tensors.push({ name, shape: [ids.length, inputSize], data: await gatherRows(source, tensor, ids) });
    }
  }

  const [base, revision] = isAbsolute(located.pinnedName) ? [located.pinnedName] : located.pinnedName.split("@");
  await writeSafetensors(join(directory, PEFT_WEIGHTS), tensors, { format: "pt" });
  await writeFiles(directory, {
    ...(await buildTokenizerFiles(source)),
    [PEFT_CONFIG]: formatJson({
      peft_type: "LORA",
      task_type: "CAUSAL_LM",
      base_model_name_or_path: base,
      revision,
      inference_mode: true,
      ...buildTargetSettings(ranks, lora.scale, config.layerCount),
      ...(ids.length > 0 && {
        trainable_token_indices: config.tiedEmbeddings ? ids : { embed_tokens: ids, lm_head: ids },
      }),
    }),
  });
  return { error: 0 };
}

function buildTargetSettings(ranks: ReadonlyMap<string, number>, scale: number, layerCount: number): object {
  const [r] = ranks.values();
  const otherRanks = [...ranks].filter(([, rank]) => rank !== r);
  const projectionNames = new Set([...ranks.keys()].map((module) => module.split(".").at(-1)));
  return {
    r,
    lora_alpha: scale * r,
    target_modules: [...(ranks.size === projectionNames.size * layerCount ? projectionNames : ranks.keys())],
    rank_pattern: Object.fromEntries(otherRanks),
    alpha_pattern: Object.fromEntries(otherRanks.map(([module, rank]) => [module, scale * rank])),
  };
}

async function gatherRows(source: ExportSource, embedding: TensorShape, ids: readonly number[]): Promise<Float32Array> {
  const [, hiddenSize] = embedding.shape;
  const rows = new Float32Array(ids.length * hiddenSize);
  let start = 0;
  for await (const { values } of readTensorChunks(source, embedding)) {
    for (const [rowIndex, id] of ids.entries()) {
      if (id >= start)
        rows.set(values.subarray((id - start) * hiddenSize, (id - start + 1) * hiddenSize), rowIndex * hiddenSize);
    }
    start += values.length / hiddenSize;
  }
  return rows;
}
