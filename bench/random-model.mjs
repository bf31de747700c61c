// Writes a model directory with random weights. The tensors are listed from config.json as transformers names them.
import { mkdir, writeFile } from "node:fs/promises";
import { dirname, join } from "node:path";
import { createRandom, sampleGaussian } from "../src/util/random.ts";

/** Prime, so that no two rows of a tiled matrix are equal. */
const TILE_LENGTH = 1_000_003;

const listLayers = (config, listLayer) =>
  Array.from({ length: config.num_hidden_layers }, (_, index) => listLayer(index)).flat();

function listDecoderTensors(config) {
  const { hidden_size: hiddenSize, intermediate_size: intermediateSize, vocab_size: vocabSize } = config;
  const headDim = config.head_dim ?? hiddenSize / config.num_attention_heads;
  const querySize = config.num_attention_heads * headDim;
  const keySize = config.num_key_value_heads * headDim;
  const layerShapes = {
    input_layernorm: [hiddenSize],
    post_attention_layernorm: [hiddenSize],
    ...(config.model_type === "qwen3" && { "self_attn.q_norm": [headDim], "self_attn.k_norm": [headDim] }),
    "self_attn.q_proj": [querySize, hiddenSize],
    "self_attn.k_proj": [keySize, hiddenSize],
    "self_attn.v_proj": [keySize, hiddenSize],
    "self_attn.o_proj": [hiddenSize, querySize],
    "mlp.gate_proj": [intermediateSize, hiddenSize],
    "mlp.up_proj": [intermediateSize, hiddenSize],
    "mlp.down_proj": [hiddenSize, intermediateSize],
  };
  const backbone = [
    ["embed_tokens.weight", [vocabSize, hiddenSize]],
    ...listLayers(config, (index) =>
      Object.entries(layerShapes).map(([name, shape]) => [`layers.${index}.${name}.weight`, shape]),
    ),
    ["norm.weight", [hiddenSize]],
  ];
  const [architecture] = config.architectures;
  if (architecture.endsWith("Model")) return backbone;
  const tensors = backbone.map(([name, shape]) => [`model.${name}`, shape]);
  if (architecture.endsWith("ForSequenceClassification")) return [...tensors, ["score.weight", [1, hiddenSize]]];
  return config.tie_word_embeddings ? tensors : [...tensors, ["lm_head.weight", [vocabSize, hiddenSize]]];
}

function listBertTensors(config) {
  const { hidden_size: hiddenSize, intermediate_size: intermediateSize } = config;
  const listWithBias = (name, ...shape) => [
    [`${name}.weight`, shape],
    [`${name}.bias`, [shape[0]]],
  ];
  return [
    ["embeddings.word_embeddings.weight", [config.vocab_size, hiddenSize]],
    ["embeddings.position_embeddings.weight", [config.max_position_embeddings, hiddenSize]],
    ["embeddings.token_type_embeddings.weight", [config.type_vocab_size, hiddenSize]],
    ...listWithBias("embeddings.LayerNorm", hiddenSize),
    ...listLayers(config, (index) => [
      ...["self.query", "self.key", "self.value", "output.dense"].flatMap((name) =>
        listWithBias(`encoder.layer.${index}.attention.${name}`, hiddenSize, hiddenSize),
      ),
      ...listWithBias(`encoder.layer.${index}.attention.output.LayerNorm`, hiddenSize),
      ...listWithBias(`encoder.layer.${index}.intermediate.dense`, intermediateSize, hiddenSize),
      ...listWithBias(`encoder.layer.${index}.output.dense`, hiddenSize, intermediateSize),
      ...listWithBias(`encoder.layer.${index}.output.LayerNorm`, hiddenSize),
    ]),
    ...listWithBias("pooler.dense", hiddenSize, hiddenSize),
  ];
}

/** Each tensor's name, row-major shape and number of elements. */
export function listTensors(config) {
  const tensors = config.model_type === "bert" ? listBertTensors(config) : listDecoderTensors(config);
  return tensors.map(([name, shape]) => ({ name, shape, elementCount: shape.reduce((a, b) => a * b) }));
}

/** The chunks of a safetensors file: f32 if `config.dtype` says so, and otherwise bf16. Norm weights are 1. */
function createWeightChunks(config) {
  const dtype = config.dtype === "float32" ? "F32" : "BF16";
  const convert = (values) =>
    dtype === "F32" ? values : Uint16Array.from(new Uint32Array(values.buffer), (bits) => bits >>> 16);
  const random = createRandom("bench");
  const noise = convert(Float32Array.from({ length: TILE_LENGTH }, () => 0.02 * sampleGaussian(random)));
  const ones = convert(new Float32Array(8192).fill(1));
  const header = { __metadata__: { format: "pt" } };
  const chunks = [];
  let offset = 0;
  for (const { name, shape, elementCount } of listTensors(config)) {
    const tile = /norm\.weight$/i.test(name) ? ones : noise;
    for (let start = 0; start < elementCount; start += tile.length) chunks.push(tile.subarray(0, elementCount - start));
    const end = offset + elementCount * tile.BYTES_PER_ELEMENT;
    header[name] = { dtype, shape, data_offsets: [offset, end] };
    offset = end;
  }
  const json = JSON.stringify(header);
  const paddedHeader = Buffer.from(json.padEnd(Math.ceil((json.length + 8) / 64) * 64 - 8));
  return [BigUint64Array.of(BigInt(paddedHeader.length)), paddedHeader, ...chunks].map((chunk) =>
    Buffer.from(chunk.buffer, chunk.byteOffset, chunk.byteLength),
  );
}

/** `jsonFiles` maps relative paths to contents, and must have config.json. */
export async function writeRandomModel(directory, jsonFiles) {
  for (const [name, content] of Object.entries(jsonFiles)) {
    await mkdir(dirname(join(directory, name)), { recursive: true });
    await writeFile(join(directory, name), JSON.stringify(content));
  }
  await writeFile(join(directory, "model.safetensors"), createWeightChunks(jsonFiles["config.json"]));
}
