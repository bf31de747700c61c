# The study of docs/results.md, on one-liners. `npm run study` runs it for each method and seed from one cold start.
model: HuggingFaceTB/SmolLM2-135M-Instruct
format:
  layout: plan
  aspects:
    - { tag: idea, label: "", description: what the line says }
    - { tag: voice, label: "", description: how it sounds }
limits: { promptTokens: 64, responseTokens: 64 }
quality: { type: fluency, model: HuggingFaceTB/SmolLM2-360M-Instruct }
# The embedder, the threshold and the reward's version are those with which the published figures were measured.
embedder: sentence-transformers/all-MiniLM-L6-v2
equivalence: { type: embedding, model: sentence-transformers/all-MiniLM-L6-v2, threshold: 0.85 }

sft:
  data: ../data/one-liners/cold-start.jsonl
  epochs: 3
  batchSize: 6
  learningRate: 1e-3

rl:
  prompts: ../data/one-liners/rl-prompts.jsonl
  steps: 40
  promptsPerStep: 1
  learningRate: 2e-4
  branching: { aspectTokens: 12 }
  reward: { version: 1, embedder: sentence-transformers/all-MiniLM-L6-v2 }

eval:
  # Emb is taken with another embedder than the reward's.
  - benchmark: custom
    name: trained-scorer
    prompts: ../data/one-liners/eval-prompts.jsonl
    maxTokens: 64
    embedder: sentence-transformers/all-MiniLM-L12-v2
  # The first six answers to half of the prompts, under a model that training never met.
  - benchmark: custom
    name: unseen-scorer
    prompts: ../data/one-liners/eval-prompts.jsonl
    limit: 10
    samples: 6
    maxTokens: 64
    quality: { type: fluency, model: HuggingFaceTB/SmolLM2-1.7B-Instruct }
    embedder: false
