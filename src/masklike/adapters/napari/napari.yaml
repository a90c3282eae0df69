name: masklike
display_name: masklike
categories: [Segmentation, Annotation]
contributions:
  commands:
    - id: masklike.create_widget
      title: Learn, segment and propagate labels
      python_name: masklike.adapters.napari.widget:MasklikeWidget
  widgets:
    - command: masklike.create_widget
      display_name: Segment by example
