"""Torchvision's transforms, v1 and v2.

Steps are recognised by exact type, since a subclass may do anything, but through its name:
importing torchvision costs seconds and 150 MB, which data without images should not pay.
"""
