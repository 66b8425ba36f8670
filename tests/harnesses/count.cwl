cwlVersion: v1.2
class: Workflow
requirements:
  ScatterFeatureRequirement: {}
inputs:
  words: string[]
outputs:
  counts:
    type: File[]
    outputSource: count/length
steps:
  count:
    scatter: word
    in: {word: words}
    out: [length]
    run:
      class: CommandLineTool
      requirements:
        DockerRequirement: {dockerPull: "deb:12"}
      baseCommand: [python, -c, "import sys; print(len(sys.argv[1]))"]
      inputs:
        word: {type: string, inputBinding: {position: 1}}
      outputs:
        length: stdout
