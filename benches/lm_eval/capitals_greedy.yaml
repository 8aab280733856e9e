# Exercises perplexity, and the check that a continuation is the greedy one.
task: capitals_greedy
dataset_path: json
dataset_kwargs:
  data_files: benches/lm_eval/capitals.jsonl
test_split: train
doc_to_text: "Q: What is the capital of {{country}}?\nA: The capital is"
output_type: loglikelihood
doc_to_target: " {{capital}}"
metric_list:
  - metric: perplexity
  - metric: acc
