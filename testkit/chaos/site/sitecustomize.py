"""Python runs only one sitecustomize, so this runs the two that the chaos cluster's nodes need."""

from importlib import import_module

import_module("testkit.doubles.netguard.sitecustomize")
import_module("testkit.doubles.sharing_site.sitecustomize")
