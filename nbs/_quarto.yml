# The site that `make docs` builds. It loads no font or script from anywhere else.
project:
  type: website

format:
  html:
    toc: true
    code-overflow: wrap
    html-math-method: mathml

website:
  navbar:
    search: true
  sidebar:
    style: floating
    collapse-level: 1
    contents:
      - text: The tour
        href: index.ipynb
      - section: The Ghost paper
        contents:
          - blocks/conv.ipynb
          - blocks/focus.ipynb
          - blocks/ghost.ipynb
          - blocks/cbam.ipynb
          - models/anchors.ipynb
          - losses/iou.ipynb
          - models/yolo.ipynb
          - { text: The study, href: study/ghost_yolo.ipynb }
      - section: The OnFire paper
        contents:
          - models/shufflenet.ipynb
          - blocks/nasnet.ipynb
          - models/nasnet.ipynb
          - blocks/pruning.ipynb
          - infer/superpixels.ipynb
          - { text: The study, href: study/onfire.ipynb }
      - section: Ember and cameras
        contents:
          - blocks/inverted.ipynb
          - models/ember.ipynb
          - losses/ember.ipynb
          - infer/boxes.ipynb
          - train/calibration.ipynb
          - infer/looking.ipynb
          - infer/alarms.ipynb
          - { text: The study, href: study/ember.ipynb }
      - section: How-tos
        contents: howto/*.ipynb
      - section: Every notebook
        contents: "*"

metadata-files: [nbdev.yml]
