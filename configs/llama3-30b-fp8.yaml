# The 30B with its layers' matmuls in fp8. It has the same model, data, batch and layout, so in one
# run.dir either recipe resumes the other. Neither its speed nor its loss has been measured.
extends: llama3-30b
train:
  precision: fp8
parallel:
  gather_fp8: true
